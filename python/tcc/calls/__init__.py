"""What happens when a module is called. It works from the manifest alone, and needs only numpy."""
