"""Ports for ranks and launchers to meet at."""

import socket

_reservations = []


def free_port():
    """A socket that is bound but not listening keeps it from other tests while a rank starts."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reservations.append(reservation)
    return reservation.getsockname()[1]
