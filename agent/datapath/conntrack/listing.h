/* GET /v1/connections: the connection table, as one JSON object a line. */
#pragma once

struct api;
struct datapath;

int connections_serve(struct api *api, struct datapath *datapath);
