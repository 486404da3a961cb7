# shellcheck shell=sh disable=SC2154
need tachyon tachyon
{
    echo BEGIN_SCENE RESOLUTION 48 48
    echo CAMERA ZOOM 1 ASPECTRATIO 1 ANTIALIASING 0 RAYDEPTH 8
    echo CENTER 0 0 -4 VIEWDIR 0 0 1 UPDIR 0 1 0 END_CAMERA
    echo LIGHT CENTER 4 4 -4 RAD 0.1 COLOR 1 1 1
    for x in -1 0 1; do
        for y in -1 0 1; do
            echo SPHERE CENTER $x $y 0 RAD 0.48
            echo TEXTURE AMBIENT 0.1 DIFFUSE 0.5 SPECULAR 0.6 OPACITY 1 COLOR 1 1 1 TEXFUNC 0
        done
    done
    echo END_SCENE
} >scene.dat
render() { tachyon scene.dat -nosave -numthreads 1 -aasamples "$size" >/dev/null; }
measure on_each_cpu render
