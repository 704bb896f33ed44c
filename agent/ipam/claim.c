#include "agent/ipam/claim.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/objects/objects.h"
#include "lib/base/addr.h"
#include "lib/base/text.h"

#define NAME_PREFIX_LENGTH (sizeof("weft-v4-") - 1)

char *claim_name(char out[CLAIM_NAME_SIZE], enum family family, uint32_t index)
{
	snprintf(out, CLAIM_NAME_SIZE, "weft-v%c-%u", family == FAMILY_V4 ? '4' : '6', index);
	return out;
}

int claim_parse_name(const char *name, enum family *family, uint32_t *index)
{
	char canonical[CLAIM_NAME_SIZE];
	int64_t number;

	if (strlen(name) <= NAME_PREFIX_LENGTH ||
	    text_parse_int(name + NAME_PREFIX_LENGTH, 0, UINT32_MAX, &number))
		return -ENOMSG;

	/* Only one spelling counts, because the name is what makes a claim exclusive. */
	for (enum family each = 0; each < FAMILY_COUNT; each++) {
		if (strcmp(name, claim_name(canonical, each, number)) == 0) {
			*family = each;
			*index = number;
			return 0;
		}
	}
	return -ENOMSG;
}

int claim_from_lease(const struct kube_lease *lease, struct claim *out)
{
	const char *version = labels_get(&lease->meta.annotations, CLAIM_VERSION_KEY);
	const char *range = labels_get(&lease->meta.annotations, CLAIM_RANGE_KEY);
	const char *size = labels_get(&lease->meta.annotations, CLAIM_BLOCK_SIZE_KEY);
	struct claim claim = { .node = lease->holder };
	enum family family;
	int64_t length;

	if (claim_parse_name(lease->meta.name, &family, &claim.index))
		return -ENOMSG;
	if (version && strcmp(version, CLAIM_VERSION) != 0)
		return -EPROTONOSUPPORT;
	if (!version || !range || !size || !lease->holder[0])
		return -EINVAL;
	if (prefix_parse(range, &claim.range) || prefix_family(&claim.range) != family ||
	    text_parse_int(size, 0, ADDR_BITS, &length) ||
	    prefix_subnet(&claim.range, length, claim.index, &claim.block))
		return -EINVAL;

	*out = claim;
	return 0;
}
