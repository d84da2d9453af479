"""Parameter groups: their routes and options, and what trainers do to them."""
