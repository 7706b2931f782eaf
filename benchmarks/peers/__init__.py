"""The peers: the programs that farm is compared with. Each module checks that its peer did the work."""
