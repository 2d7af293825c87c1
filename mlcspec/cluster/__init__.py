"""Replicas on Ray Serve, behind one door. Only `ray_serve/` imports Ray."""
