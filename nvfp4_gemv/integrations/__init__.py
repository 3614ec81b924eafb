"""Other frameworks. Each is imported only when its integration is used."""
