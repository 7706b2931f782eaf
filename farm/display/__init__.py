"""Text formatting that all front ends share. No module uses the store or imports Typer."""
