"""What is chosen for the user: the scaling, the candidates, the rates, and the blend that is released."""
