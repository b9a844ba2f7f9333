"""The answerers. A mode puts them in order, and each answers a call or passes it on."""
