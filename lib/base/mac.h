/* Ethernet addresses as text. */
#pragma once

#include <stdint.h>

#define MAC_SIZE 6
#define MAC_TEXT_SIZE 18

/* Six pairs of hexadecimal digits with colons between. Returns 0 or -EINVAL. */
int mac_parse(const char *text, uint8_t out[MAC_SIZE]);

/* Returns out. */
char *mac_format(char out[MAC_TEXT_SIZE], const uint8_t mac[MAC_SIZE]);

/* The text lasts until the end of the enclosing block. */
#define mac_text(mac) mac_format((char[MAC_TEXT_SIZE]){ 0 }, mac)
