/* Tells which objects of kinds that Weft does not read must not be skipped in silence. */
#pragma once

#include "lib/kube/manifest/document.h"

/* Whether an apiVersion belongs to an extension's group, and not to that of `ours`. */
bool manifest_is_other_group(const char *api_version, const char *ours);

/* -EINVAL if no cluster has such a kind, and one that Weft reads was probably meant. */
int other_kind_check_spelling(const struct manifest_document *document, struct parse_error *error);

/* Whether its author expects it to allow or deny traffic. */
bool other_kind_is_policy(const struct manifest_document *document);
