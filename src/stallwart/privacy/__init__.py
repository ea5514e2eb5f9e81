"""Takes secrets and names out of what is stored, sent or shared."""
