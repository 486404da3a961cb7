# shellcheck shell=sh disable=SC2154
need nginx nginx
need ab apache2-utils
address=127.0.0.1:$((20000 + $$ % 10000))
cat >nginx.conf <<END
daemon off; master_process off; pid $scratch/pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path $scratch/t; proxy_temp_path $scratch/t; fastcgi_temp_path $scratch/t;
    uwsgi_temp_path $scratch/t; scgi_temp_path $scratch/t;
    server { listen $address; root $scratch; }
}
END
seq 1000 >page
nginx -p "$scratch" -c "$scratch/nginx.conf" &
server=$!
trap 'kill $server; rm -rf "$scratch"' EXIT
until [ -s pid ]; do
    kill -0 $server 2>/dev/null
    sleep 0.05
done
fetch() { ab -q -k -c 4 -n $((size * 20)) "http://$address/page" >report; }
measure fetch
if grep -E '^(Failed requests: *[1-9]|Non-2xx)' report >&2; then exit 1; fi
