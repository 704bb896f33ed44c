/*
 * Updating SCTP's checksum, a CRC32c, without reading the packet. A CRC is linear: changing some
 * bytes changes it by the remainder of their difference, followed by as many zeroes as there are
 * bytes after them. Polynomials are held as the CRC is, with the coefficient of x^0 in the top bit.
 */
#pragma once

#include "bpf/base/common.h"

#define CRC32C_POLYNOMIAL 0x82f63b78
#define CRC32C_ONE_BYTE (1U << (31 - 8)) /* x^8 */
#define CRC32C_SIZE_BITS 16

/* Returns the product modulo the polynomial. Masks leave the verifier no branch to explore. */
SUBPROG weft_crc_multiply(__u32 a, __u32 b)
{
	__u32 product = 0;

	for (int i = 0; i < 32; i++) {
		__u32 carry = -(b & 1);

		barrier_var(carry);
		product ^= b & (__u32)((__s32)a >> 31);
		b = b >> 1 ^ (carry & CRC32C_POLYNOMIAL);
		a <<= 1;
	}
	return product;
}

/*
 * What the CRC of `size` bytes changes by when the first four change by `difference`. Both are
 * little-endian, as SCTP stores its checksum.
 */
SUBPROG weft_crc_change(__u32 difference, __u32 size)
{
	__u32 power = CRC32C_ONE_BYTE;

	for (int i = 0; i < CRC32C_SIZE_BITS && size; i++, size >>= 1) {
		if (size & 1)
			difference = weft_crc_multiply(difference, power);
		power = weft_crc_multiply(power, power);
	}
	return difference;
}
