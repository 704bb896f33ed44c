/* What a runtime gives the plugin. Lines: CNI_CONTAINERID, CNI_IFNAME, CNI_ARGS, then the config.
 */
#include <stdio.h>

#include "plugin/result.h"
#include "test/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const char *const variables[] = { "CNI_CONTAINERID", "CNI_IFNAME", "CNI_ARGS" };
	static char settings[ARRAY_SIZE(variables)][1024];
	AUTO(free) char *text = fuzz_text(data, size);
	struct call call = {};
	char *rest = text;

	/* Not setenv(), which keeps every value that it was ever given. */
	for (size_t i = 0; i < ARRAY_SIZE(variables); i++) {
		snprintf(settings[i], sizeof(settings[i]), "%s=%s", variables[i],
			 strsep(&rest, "\n") ?: "");
		putenv(settings[i]);
	}
	if (!rest)
		return 0;
	if (call_read_config(&call, rest, strlen(rest)) || call_read_sandbox(&call, false) ||
	    call_read_arguments(&call) || result_start(&call))
		assert(*call.error);
	else
		result_append(&call, &(struct veth){},
			      &(struct pod_network){ .addr = { addr_from_v4(1) }, .mtu = 1450 });
	call_clear(&call);
	return 0;
}
