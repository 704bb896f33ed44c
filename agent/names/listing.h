/* The agent's route for `weft fqdn`. */
#pragma once

#include "agent/core/agent.h"

int names_serve(struct agent *agent);
