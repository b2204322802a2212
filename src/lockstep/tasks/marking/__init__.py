"""What tagging, spans and relations share: they mark stretches of a text, and read it word by word."""
