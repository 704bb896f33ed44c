#include "lib/base/mac.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int mac_parse(const char *text, uint8_t out[MAC_SIZE])
{
	uint8_t mac[MAC_SIZE];

	for (int i = 0; i < MAC_SIZE; i++, text += 3) {
		if (!isxdigit((unsigned char)text[0]) || !isxdigit((unsigned char)text[1]) ||
		    text[2] != (i < MAC_SIZE - 1 ? ':' : '\0'))
			return -EINVAL;
		mac[i] = strtoul(text, NULL, 16);
	}
	memcpy(out, mac, MAC_SIZE);
	return 0;
}

char *mac_format(char out[MAC_TEXT_SIZE], const uint8_t mac[MAC_SIZE])
{
	snprintf(out, MAC_TEXT_SIZE, "%02x:%02x:%02x:%02x:%02x:%02x", mac[0], mac[1], mac[2],
		 mac[3], mac[4], mac[5]);
	return out;
}
