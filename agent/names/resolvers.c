#include "agent/names/resolvers.h"

#include <errno.h>
#include <string.h>

#include "agent/datapath/datapath.h"
#include "lib/base/log.h"
#include "lib/kube/store/store.h"

#define SETTING "policy.names.resolvers"

/* Fills `out` with the resolver's addresses, unset where it has none. */
static enum resolver_kind find_addrs(const struct resolvers *resolvers,
				     const struct resolver *resolver,
				     struct ip_addr out[FAMILY_COUNT])
{
	const struct kube_service *service = NULL;

	if (resolver->name)
		service =
			store_service(resolvers->agent->store, resolver->namespace, resolver->name);
	out[0] = service ? service->cluster_ip[0] : resolver->addr;
	out[1] = service ? service->cluster_ip[1] : (struct ip_addr){};
	/* A ClusterIP that the operator has listed means that Service. */
	return service || store_service_by_addr(resolvers->agent->store, &resolver->addr)
		       ? RESOLVER_SERVICE
		       : RESOLVER_ADDRESS;
}

static int remove_if_unlisted(const void *key, const void *value, void *context)
{
	const struct resolvers *resolvers = context;

	for (size_t i = 0; i < resolvers->configured.count; i++) {
		struct ip_addr addr[FAMILY_COUNT];

		find_addrs(resolvers, &resolvers->configured.items[i], addr);
		if (addr_equal(&addr[0], key) || addr_equal(&addr[1], key))
			return 0;
	}
	return table_delete(resolvers->agent->datapath, TABLE_RESOLVERS, key);
}

static int write_addr(struct datapath *datapath, const struct ip_addr *addr, uint32_t kind)
{
	uint32_t written;

	if (addr_is_unset(addr) ||
	    (!table_get(datapath, TABLE_RESOLVERS, addr, &written) && written == kind))
		return 0;
	return table_put(datapath, TABLE_RESOLVERS, addr, &kind);
}

static int step(void *context, uint64_t deadline_ns)
{
	struct resolvers *resolvers = context;
	struct datapath *datapath = resolvers->agent->datapath;
	int error;

	if (!store_synced(resolvers->agent->store, KUBE_BIT(KUBE_SERVICE)))
		return RECONCILE_DONE;
	error = table_each(datapath, TABLE_RESOLVERS, remove_if_unlisted, resolvers);
	for (size_t i = 0; !error && i < resolvers->configured.count; i++) {
		struct ip_addr addr[FAMILY_COUNT];
		uint32_t kind = find_addrs(resolvers, &resolvers->configured.items[i], addr);

		for (int family = 0; !error && family < FAMILY_COUNT; family++)
			error = write_addr(datapath, &addr[family], kind);
	}
	return error ? fail_errno(error, "cannot write the trusted resolvers") : RECONCILE_DONE;
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	return step(context, deadline_ns);
}

static const struct reconciler_ops ops = { "resolvers", .step = step, .verify = verify,
					   .delays_readiness = true };

/* There are only a few resolvers, so a step costs less than finding out whether it is needed. */
static void on_services(void *context)
{
	reconciler_mark(((struct resolvers *)context)->reconciler);
}

static int add_resolver(struct resolvers *resolvers, const char *text)
{
	const char *slash = strchr(text, '/');
	struct resolver resolver = {};

	if (slash ? slash == text || slash[1] < 'a' || strchr(slash + 1, '/')
		  : addr_parse(text, &resolver.addr) || addr_is_unset(&resolver.addr))
		return fail(-EINVAL,
			    SETTING ": \"%s\" is neither an address nor a Service's NAMESPACE/NAME",
			    text);
	if (slash && (resolver.namespace = strdup(text))) {
		resolver.namespace[slash - text] = '\0';
		resolver.name = resolver.namespace + (slash - text) + 1;
	}
	if ((slash && !resolver.name) ||
	    !array_push(resolvers->configured.items, resolvers->configured.count, resolver)) {
		free(resolver.namespace);
		return fail_errno(-ENOMEM, "cannot read " SETTING);
	}
	return 0;
}

int resolvers_open(struct resolvers *resolvers, struct agent *agent)
{
	const struct store_subscriber subscriber = { KUBE_BIT(KUBE_SERVICE),
						     .on_batch = on_services,
						     .context = resolvers };
	const char *const *texts;
	size_t count = config_strings(agent->config, SETTING, &texts);
	int error = 0;

	resolvers->agent = agent;
	for (size_t i = 0; !error && i < count; i++)
		error = add_resolver(resolvers, texts[i]);
	if (!error)
		error = reconciler_new(&resolvers->reconciler, agent, &ops, resolvers);
	if (error)
		return error;
	reconciler_mark(resolvers->reconciler);
	error = store_subscribe(agent->store, &subscriber);
	return error ? fail_errno(error, "cannot follow the resolvers' Services") : 0;
}

void resolvers_close(struct resolvers *resolvers)
{
	if (resolvers->agent)
		store_unsubscribe(resolvers->agent->store, resolvers);
	for (size_t i = 0; i < resolvers->configured.count; i++)
		free(resolvers->configured.items[i].namespace);
	free(take(resolvers->configured.items));
}
