"""`keep_tasks`: an update keeps the tasks and the labels of the model that it starts from, and protects them."""
