"""The exact solver: from class moments to the game's equilibrium and its certificate."""
