"""Reading and writing images, directories of them, tables, model files and HTML pages."""
