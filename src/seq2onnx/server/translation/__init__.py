"""Offers the server's models as one translation service, with LibreTranslate's API."""
