"""Language-model training through Levanter's `Trainer`."""
