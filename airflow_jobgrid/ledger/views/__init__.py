"""What people and their programs read, as rows of plain JSON values."""
