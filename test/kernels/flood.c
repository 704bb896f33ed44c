/* flood ADDRESS: opens 65,536 answered flows, as pings with every identifier. */
#include <errno.h>
#include <netdb.h>
#include <netinet/icmp6.h>
#include <netinet/ip_icmp.h>
#include <stdio.h>
#include <sys/socket.h>

int main(int argc, char **argv)
{
	const struct addrinfo hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_RAW };
	struct addrinfo *peer;
	int fd, is_v4;

	if (argc != 2 || getaddrinfo(argv[1], NULL, &hints, &peer)) {
		fputs("usage: flood ADDRESS\n", stderr);
		return 2;
	}
	is_v4 = peer->ai_family == AF_INET;
	fd = socket(peer->ai_family, SOCK_RAW, is_v4 ? IPPROTO_ICMP : IPPROTO_ICMPV6);
	for (unsigned int id = 0; id <= UINT16_MAX; id++) {
		struct icmphdr ping = { .type = is_v4 ? ICMP_ECHO : ICMP6_ECHO_REQUEST };
		unsigned int sum = (ICMP_ECHO << 8) + id;

		/* The kernel replaces the checksum for IPv6. */
		ping.un.echo.id = htons(id);
		ping.checksum = htons(~(sum + (sum >> 16)));
		/* A raw socket hears of a full queue or a drop, which a flood is meant to cause. */
		if (sendto(fd, &ping, sizeof(ping), 0, peer->ai_addr, peer->ai_addrlen) < 0 &&
		    errno != ENOBUFS) {
			perror("flood");
			return 1;
		}
	}
	return 0;
}
