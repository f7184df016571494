"""A stand-in for a coding agent: it calls no model, and its costs are made up."""

import json
import os
import time

COSTS = {1: 0.45, 2: None, 3: 0.65}

iteration = int(os.environ.get("FULLSEND_ITERATION", "1"))
print(f"stand-in agent: pretending to fix the tests, try {iteration}", flush=True)
time.sleep(0.2)
cost = COSTS.get(iteration, 0.5)
if cost is not None:
    print(json.dumps({"total_cost_usd": cost}))
