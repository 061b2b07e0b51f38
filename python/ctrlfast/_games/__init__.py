"""The closed-loop games, and the one loop that plays them."""
