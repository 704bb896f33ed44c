/* The choice of a proxy. The expected values follow Go's httpproxy package, which kubectl uses. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "lib/base/util.h"
#include "lib/kube/client/proxy.h"

#include <cmocka.h>

#define PROXY "http://proxy.test:3128"

static void expect(const char *server, const char *configured, const char *expected)
{
	AUTO(free) char *chosen = kube_proxy_choose(server, configured);

	assert_string_equal(chosen, expected);
}

static void no_proxy_takes_domains_addresses_ports_and_ranges(void **state)
{
	static const char *const cases[][3] = {
		{ "https://api.a.test", "", PROXY },
		{ "https://api.a.test", "b.test, *", "" },
		{ "https://api.a.test/path", "api.a.test:443", "" },
		{ "https://api.a.test:6443", "b.test, A.test:6443", "" },
		{ "https://api.a.test:6443", "api.a.test:443", PROXY },
		{ "https://api.a.test", "*.a.test", "" },
		{ "https://a.test", ".a.test", PROXY },
		{ "https://aa.test", "a.test,:443,:,[,]:", PROXY },
		{ "https://10.0.0.1:6443", "10.0.0.1:6443", "" },
		{ "https://10.0.0.1", "10.0.0.0/8", "" },
		{ "https://10.0.0.1", "0.0.1,10.0.0.1:80", PROXY },
		{ "https://[fd00::1]", "[fd00:0::1]:443", "" },
		{ "https://[fd00::1]:6443", "fd00::1", "" },
		{ "https://[fd00::1]", "fd00::/8", "" },
		{ "https://localhost:6443", "", "" },
		{ "https://127.0.0.2", "", "" },
		{ "https://[::1]", "", "" },
	};

	clearenv();
	setenv("HTTPS_PROXY", PROXY, 1);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		setenv("NO_PROXY", cases[i][1], 1);
		expect(cases[i][0], NULL, cases[i][2]);
	}
}

static void the_kubeconfig_comes_first_and_then_upper_case(void **state)
{
	clearenv();
	setenv("ALL_PROXY", PROXY, 1);
	expect("https://a.test", NULL, "");
	setenv("https_proxy", "lower.test:1", 1);
	expect("https://a.test", NULL, "http://lower.test:1");
	setenv("HTTPS_PROXY", PROXY, 1);
	expect("https://a.test", NULL, PROXY);
	expect("http://a.test", NULL, "");
	setenv("no_proxy", "*", 1);
	expect("https://a.test", NULL, "");
	expect("https://a.test", PROXY, PROXY);
}

static void a_proxys_url_means_what_it_means_to_kubectl(void **state)
{
	expect("https://a.test", "socks5://me:x@proxy.test:1", "socks5h://me:x@proxy.test:1");
	expect("https://a.test", "http://me:x@proxy.test/", "http://me:x@proxy.test:80");
	expect("https://a.test", "https://proxy.test", "https://proxy.test");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(no_proxy_takes_domains_addresses_ports_and_ranges),
		cmocka_unit_test(the_kubeconfig_comes_first_and_then_upper_case),
		cmocka_unit_test(a_proxys_url_means_what_it_means_to_kubectl),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
