"""Language modelling: predicting the next token of packed documents."""
