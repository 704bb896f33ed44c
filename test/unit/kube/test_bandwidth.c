/* Bandwidth annotations, which are Kubernetes quantities. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/util.h"
#include "lib/kube/objects/bandwidth.h"

static const struct {
	const char *text;
	int error;
	uint64_t bits;
} cases[] = {
	{ "1k", 0, 1000 },
	{ "1000", 0, 1000 },
	{ "10M", 0, 10000000 },
	{ "+1.5G", 0, 1500000000 },
	{ ".5M", 0, 500000 },
	{ "2.M", 0, 2000000 },
	{ "1Ki", 0, 1024 },
	{ "1.5Mi", 0, 1572864 },
	{ "1e6", 0, 1000000 },
	{ "1E+6", 0, 1000000 },
	{ "10000e-1", 0, 1000 },
	{ "1000000m", 0, 1000 },
	{ "1P", 0, 1000000000000000 },
	{ "999", -ERANGE, 0 },
	{ "0", -ERANGE, 0 },
	{ "10m", -ERANGE, 0 },
	{ "-1M", -ERANGE, 0 },
	{ "1Pi", -ERANGE, 0 },
	{ "1E", -ERANGE, 0 },
	{ "1e99", -ERANGE, 0 },
	{ "", -EINVAL, 0 },
	{ "M", -EINVAL, 0 },
	{ ".", -EINVAL, 0 },
	{ "10K", -EINVAL, 0 },
	{ "10Mbps", -EINVAL, 0 },
	{ "10 M", -EINVAL, 0 },
	{ " 10M", -EINVAL, 0 },
	{ "0x1000", -EINVAL, 0 },
	{ "1e", -EINVAL, 0 },
	{ "inf", -EINVAL, 0 },
	{ "1,5M", -EINVAL, 0 },
};

static void quantities_are_read_as_kubernetes_reads_them(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		uint64_t bits = 0;
		int error = kube_bandwidth_parse(cases[i].text, &bits);

		if (error != cases[i].error || bits != cases[i].bits)
			fail_msg("\"%s\" gave %d and %lu", cases[i].text, error, bits);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(quantities_are_read_as_kubernetes_reads_them),
	};

	return cmocka_run_group_tests_name("bandwidth", tests, NULL, NULL);
}
