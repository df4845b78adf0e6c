"""What stands in for the inverse Hessian, and what each choice costs."""
