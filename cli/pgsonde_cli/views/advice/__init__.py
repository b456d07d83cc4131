"""The views of advice, and the parts of them that `top` and the HTML report share."""
