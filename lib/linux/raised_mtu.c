#include "lib/linux/raised_mtu.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/text.h"

#define MARKER "weft-mtu-was:"

uint32_t link_former_mtu(const struct link_info *link)
{
	const char *marker = strstr(link->alias, MARKER);
	int64_t mtu;

	return marker && !text_parse_int(marker + strlen(MARKER), 1, UINT16_MAX, &mtu) ? mtu : 0;
}

static int set_mtu(struct netlink *netlink, const struct link_info *link, uint32_t mtu,
		   const char *alias, size_t alias_size)
{
	struct nlmsghdr *message = link_begin(netlink, link->ifindex);

	mnl_attr_put_u32(message, IFLA_MTU, mtu);
	mnl_attr_put(message, IFLA_IFALIAS, alias_size, alias);
	return netlink_send(netlink, NULL, NULL);
}

int link_raise_mtu(struct netlink *netlink, const struct link_info *link, uint32_t mtu)
{
	char alias[sizeof(link->alias)];
	size_t size;

	if (link_former_mtu(link))
		return set_mtu(netlink, link, mtu, link->alias, strlen(link->alias));
	size = snprintf(alias, sizeof(alias), "%s%s" MARKER "%u", link->alias,
			link->alias[0] ? " " : "", link->mtu);
	return size < sizeof(alias) ? set_mtu(netlink, link, mtu, alias, size) : -ENAMETOOLONG;
}

int link_restore_mtu(struct netlink *netlink, const struct link_info *link)
{
	uint32_t former = link_former_mtu(link);
	size_t size;

	if (!former)
		return 0;
	size = strstr(link->alias, MARKER) - link->alias;
	return set_mtu(netlink, link, MIN(former, link->mtu), link->alias, size ? size - 1 : 0);
}
