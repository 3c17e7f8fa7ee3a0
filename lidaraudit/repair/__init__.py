"""Write repaired clouds and tiles."""
