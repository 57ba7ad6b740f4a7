"""Reading contacts-v1 documents."""
