"""A view of a diagnosis (what to fold, what to show), then text, SVG and HTML."""
