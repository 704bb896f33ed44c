/*
 * The relay's TLS key, which it makes as it starts and keeps only in memory. Agents trust its
 * self-signed certificate for as long as the ConfigMap lists it, so that never needs renewing.
 */
#pragma once

#include <openssl/ssl.h>

/* All zeroes is an empty one. */
struct identity {
	SSL_CTX *tls;
	char *certificate; /* PEM */
};

/* Logs a failure, after which it still needs clearing. */
int identity_make(struct identity *identity);
void identity_clear(struct identity *identity);
