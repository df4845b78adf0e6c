"""Config-driven runs that compare unlearning with retraining. The interface is the command line and its configs."""
