"""What each hot kernel costs on a card, counted in the assembly that Intel's compiler makes of it."""
