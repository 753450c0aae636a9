"""What the methods that pool a backbone's maps share."""
