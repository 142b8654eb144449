"""What admission says of a gang as a whole: whether all its members will ever exist, and whether they fit."""
