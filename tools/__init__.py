"""Scripts that keep the project's generated files current."""
