"""A request's settings and text as the draws that choose its tokens."""
