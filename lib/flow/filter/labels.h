/* Label selectors in kubectl's notation, matched against one end of a flow. */
#pragma once

#include "lib/flow/record/flow.h"

struct label_query;

/* Keys may carry Hubble's "k8s:" or "reserved:". Returns 0, -EINVAL or -ENOMEM. */
int label_query_parse(struct label_query **out, const char *text);
void label_query_free(struct label_query *query);
DEFINE_AUTO(struct label_query *, label_query_free)

/* NULL stands for an address outside the cluster. */
bool label_query_matches(const struct label_query *query, const struct flow_name *end);
