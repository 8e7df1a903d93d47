"""Image files, and folders of them with a sub-folder for each class."""
