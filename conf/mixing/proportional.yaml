policy: proportional
