"""Items from the bytes of a file, as people really save them. What is ambiguous is refused with its line."""
