"""The schedules that only training needs."""
