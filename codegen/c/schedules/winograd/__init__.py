"""3×3 convolution by Winograd's F(2×2, 3×3) and F(4×4, 3×3), after Lavin and Gray (2016)."""
