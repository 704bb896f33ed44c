/* Replies of ARM and of the token services, and resource ids. A NIC never grows past its limit. */
#include "controller/nic_edit.h"
#include "controller/reply.h"
#include "test/fuzz/fuzz.h"

static void grow(cJSON *nic, unsigned int need)
{
	struct nic_goal goal = { need, 16, NIC_ADDRESSES_MAX, "/group", need % 2 };
	unsigned int before = nic_size(nic);
	static const struct nic_usage usage = { .missing = { "10.0.0.9" }, .may_release = true };
	struct nic_findings found;
	struct nic_change change;

	nic_is_wanted(nic, "/subnet", false);
	if (nic_grow(nic, &goal, &change))
		return;
	assert(nic_size(nic) == before + change.added);
	assert(!change.added || nic_size(nic) <= NIC_ADDRESSES_MAX);
	nic_drop_unassigned(nic, nic);

	/* The agent has agreed to nothing. */
	if (nic_edit(nic, nic, &goal, &usage, &found) || found.removed)
		abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	AUTO(cJSON_Delete) cJSON *body = fuzz_json(data, size);
	const cJSON *nics = json_get(body, INSTANCE_NICS);
	AUTO(free) char *text = fuzz_text(data, size);
	unsigned int lifetime_s;
	struct parse_error why;
	const char *token;
	cJSON *nic;

	assert(!resource_type_of(text) || (*text == '/' && !strchr(text, '?')));
	reply_operation(body);
	reply_fault(400, body, &why);
	fuzz_check_printable(why.message);
	token = reply_token(body, &lifetime_s);
	assert(!token || (lifetime_s && !strchr(token, '\n')));

	grow(body, size % 200);
	cJSON_ArrayForEach(nic, nics)
		grow(nic, size % 200);
	cJSON_Delete(instance_update(body));
	return 0;
}
