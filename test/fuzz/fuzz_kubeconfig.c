/* Kubeconfig files. Reading one opens no other file and runs no plugin. */
#include "lib/kube/client/kubeconfig.h"
#include "test/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct kube_options options = { .kubeconfig = fuzz_file(data, size) };
	struct kube_config config = {};
	struct parse_error error = {};

	if (kube_config_load(&config, &options, &error))
		assert(*error.message);
	else
		assert(strncmp(config.server, "http", strlen("http")) == 0);
	kube_config_clear(&config);
	return 0;
}
