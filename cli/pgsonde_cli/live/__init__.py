"""What commands need to follow a live server."""
