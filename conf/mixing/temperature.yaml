policy: temperature
temperature: 2.0 # shares follow size to the power 1 / temperature
