"""Reading a domain from a list file of image paths and labels."""
